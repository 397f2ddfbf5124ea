"""The model folder: its manifest, tensor files and selections of layers. It knows nothing of devices."""
