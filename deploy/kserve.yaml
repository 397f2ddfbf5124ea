# ffnserve as a KServe predictor, speaking the Open Inference Protocol.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: ffnserve
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 4
    # This covers a drain: --timeout, 30 s more for slow readers, and time to exit. Knative gives a pod that long to stop.
    # Without Knative, also set terminationGracePeriodSeconds to it.
    timeout: 335
    enableServiceLinks: false
    containers:
      - name: kserve-container
        image: ffnserve:0.2.0
        args: [/mnt/models, --device, cuda, --port, "8080"]
        env:
          - {name: PROTOCOL, value: v2}
          - {name: STORAGE_URI, value: "pvc://ffnserve-models/"}  # a repository, which KServe puts at /mnt/models
        ports:
          - {containerPort: 8080, protocol: TCP}
        readinessProbe:
          httpGet: {path: /v2/health/ready, port: 8080}
          timeoutSeconds: 5
        resources:
          requests: {cpu: "2", memory: 8Gi}
          limits: {cpu: "2", memory: 8Gi, nvidia.com/gpu: 1}  # KServe would fill in 1 CPU, which is below the request.
