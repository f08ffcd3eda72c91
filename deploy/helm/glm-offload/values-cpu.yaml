# For nodes without a GPU. Set memory.weightsMiB for a model with more dense layers than GLM-5.
device: cpu

memory:
  queueMiB: 256
  transportMiB: 256
  requestMiB: 64

# The server starts a thread for each core of the limit.
resources:
  requests:
    cpu: 4
  limits:
    cpu: 4

autoscaling:
  targetQueueMicroseconds: 100000

prometheusRule:
  latencySeconds: 5
