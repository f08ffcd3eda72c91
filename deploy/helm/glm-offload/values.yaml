# Required: a Hub id such as zai-org/GLM-4.5, a folder under /models, or synthetic:glm-4.5.
model: ""
# The branch, tag or commit of a Hub model. With a commit, every replica gets the same weights.
revision: main
# Dense or expert layers, such as "0-19", [0, 2] or all. Empty means every dense layer.
layers: ""
# In place of layers: one Deployment for each entry, such as ["0-20", "21-45"]. "glm-offload plan" prints
# entries with their sizes. Only layers is required. The last four keys are merged over the values of the same name.
#   - layers: "0-20"
#     weightsGiB: 87.5    # Sets the memory on a CPU.
#     downloadGiB: 87.5   # Sets the disk for the download. By default weightsGiB.
#     replicas: 2
#     autoscaling: {}
#     resources: {}
#     nodeSelector: {}
shards: []
# cuda or cpu. values-cpu.yaml has the settings that suit a CPU.
device: cuda
# Of each shard.
replicas: 1

image:
  repository: glm-offload
  # By default the chart's appVersion, with -cpu after it for the CPU.
  tag: ""
  # sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

weights:
  # A volume, mounted read-only at /models. Example: {persistentVolumeClaim: {claimName: models}}
  # Its files are never changed, so user 65532 must be able to read them.
  volume: {}
  # A volume for downloads, which replicas can share. By default an emptyDir.
  # The kubelet makes its files writable for podSecurityContext.fsGroup, unless that is null.
  cacheVolume: {}
  # A Secret whose key "token" is a Hugging Face token, for gated and private models.
  hubTokenSecret: ""

auth:
  # Whether callers must send a bearer token.
  enabled: true
  # One token a line, each optionally after a name and a space. A change restarts no pod.
  # Empty keeps the release's current tokens, or generates one for a new release.
  token: ""
  # In place of token: a Secret whose key "token" holds such lines.
  existingSecret: ""

tls:
  # A kubernetes.io/tls Secret, which turns TLS on. Renewals need no restart.
  existingSecret: ""
  # A Secret with the key "ca.crt". Callers then need a certificate from that authority.
  clientCaSecret: ""

# The container's memory request and limit are queue + 2 * transport + shared + the program's own.
memory:
  queueMiB: 1024
  # gRPC's own buffers. At least twice requestMiB.
  transportMiB: 1024
  # The most tensor data in one request. Our clients split larger tensors by themselves.
  requestMiB: 256
  # Lent only to callers in the same pod.
  sharedMiB: 0
  # Added on a CPU: the served layers, and 256 more if any has experts. This fits the dense layers of
  # GLM-4.5 to GLM-5.3. A shard without weightsGiB requests this much for its weights, and has no limit.
  weightsMiB: 1296

# The pod's grace period is derived from these.
shutdown:
  # A stopping pod is not ready but still serves for this long, while callers move away.
  delaySeconds: 5
  # Accepted calls then get this long.
  drainSeconds: 25

# What the pod asks one of, when the device is cuda. Example: nvidia.com/mig-1g.10gb
gpuResource: nvidia.com/gpu
# Overrides the derived memory and GPU.
resources:
  requests:
    cpu: 4

logFormat: json
# Further server flags, which win over the chart's. Example: [--max_batch_tokens=4096]
extraArgs: []
# Example: [{name: HF_ENDPOINT, value: "https://mirror.example"}]
extraEnv: []

# Beside this Service there is always a headless one, NAME-headless.
service:
  type: ClusterIP
  annotations: {}

# A new pod is ready before an old one stops, which takes a spare GPU.
# Without one, set maxSurge to 0 and maxUnavailable to 1.
rollingUpdate:
  maxSurge: 1
  maxUnavailable: 0
# When a rollout is reported as stuck. A shard gets a minute more for each of its weightsGiB.
# A download is never cut short.
progressDeadlineSeconds: 3600

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Of each shard. Needs serviceMonitor and prometheus-adapter.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # The mean wait for a batch that replicas are added to stay under.
  targetQueueMicroseconds: 2000
  behavior:
    # One at a time: queue time grows much faster than load, and callers take minutes to move.
    scaleUp:
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]

networkPolicy:
  enabled: false
  # Who may call: by default, pods in this namespace.
  callers:
    - podSelector: {}
  # Who may read metrics: by default, pods in any namespace.
  scrapers:
    - namespaceSelector: {}
  # DNS and HTTPS, for the Hub. With weights from a volume, [] will do.
  egress:
    - ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
        - {protocol: TCP, port: 443}

# These two need the Prometheus Operator. Give them the labels that your Prometheus selects.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  # The 99th percentile above which the latency alert fires.
  latencySeconds: 0.1
  # Added to those of serviceMonitor.
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

fullnameOverride: ""
podLabels: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  # Without weights.cacheVolume this becomes a supplemental group, which changes no files.
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
serviceAccountName: ""
runtimeClassName: ""
priorityClassName: ""
nodeSelector: {}
affinity: {}
# A GPU pod also tolerates the taint nvidia.com/gpu.
tolerations: []
# By default replicas prefer different nodes.
topologySpreadConstraints: []
