# Replicas of one server. Push the image to your registry, and put a repository on the claim ffnserve-models.
# For shards, make a copy for each with its own name and FFNSERVE_LAYERS, and route to them as ../nginx.conf does.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ffnserve
spec:
  selector:
    matchLabels: {app: ffnserve}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # A surge would need a spare GPU.
  template:
    metadata:
      labels: {app: ffnserve}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8002"}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 105  # the pause before stopping, FFNSERVE_TIMEOUT, 30 s for slow readers, and 5
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: ffnserve
          image: ffnserve:0.2.0
          env:
            - {name: FFNSERVE_SOURCES, value: /models}
            - {name: FFNSERVE_DEVICE, value: cuda}
            - {name: FFNSERVE_TIMEOUT, value: "60"}
            - {name: FFNSERVE_LOG_FORMAT, value: json}
            - {name: FFNSERVE_METRICS_PORT, value: "8002"}  # It asks for no key, so the Service leaves it out.
            - name: FFNSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: ffnserve, key: api-key, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 8002}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5  # Parsing the largest JSON holds up the probe for seconds.
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}  # until the Service has stopped sending requests here
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: ffnserve-models, readOnly: true}
---
apiVersion: v1
kind: Service
metadata:
  name: ffnserve
spec:
  selector: {app: ffnserve}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: ffnserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: ffnserve}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    # The event loop is full at one core, which is half of the request.
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 40}
    # The rate of ffnserve_device_busy_seconds_total, from a Prometheus adapter. Without one, remove this entry.
    - type: Pods
      pods:
        metric: {name: ffnserve_device_busy_seconds}
        target: {type: AverageValue, averageValue: 700m}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ffnserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: ffnserve}
