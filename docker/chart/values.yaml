# Required: shardfeed, shardfeed-python or your extension of it, in a registry of yours.
image: ""
imagePullSecrets: []

# Required: the text of the TOML file of `shardfeed serve --config`, as from
# `--set-file config=shardfeed.toml`. Write its paths in full. The chart's flags beat its `listen`,
# `admin`, `grace` and `log_format`. A change replaces the pods.
config: ""

# One of token.secret, clientCa.secret and insecure is required. The Secrets must exist in the
# release's namespace. A change to one reaches the running pods.
token:
  secret: ""
  # Each line of it is a valid token.
  key: token
tls:
  # Has the keys tls.crt and tls.key.
  secret: ""
# The authorities of the trainers' certificates. Needs tls.secret.
clientCa:
  secret: ""
  key: ca.crt
# Lets anyone who can reach the pods read the data.
insecure: false

# Disregarded with autoscaling.
replicas: 2
# Of each replica. Requests default to the limits, each dataset's `workers` to the CPU limit, and
# `buffer` to a quarter of the memory limit.
resources:
  limits:
    cpu: 4
    memory: 8Gi
# Of /tmp, which is writable for the sake of your dataset's code. The root is not.
tmpSize: 1Gi
# Keeps indexes, recoded blocks and copies of remote objects.
cache:
  # The volume's limit in GiB, of which the cache takes nine tenths. With 0 there is no volume, and
  # `cache_dir` and `cache_size` in `config` count.
  sizeGi: 10
  # A PersistentVolumeClaim that replicas and `shardfeed prepare` share, in place of the node's disk.
  claim: ""

# How many replicas may be evicted at a time: a number or a percentage.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs a custom metrics adapter that serves `metric`: see docs/deployment.md.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 16
  metric: shardfeed_trainer_wait_share
  # The percentage of their time that trainers may wait.
  waitPercent: 5
  # Waiting is not in proportion to load: it is near 0 with enough replicas, however many too many.
  # Unchecked, the autoscaler would jump between the two bounds.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60
      policies:
        - {type: Percent, value: 50, periodSeconds: 180}
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}

# "[::]" where pods have IPv6 addresses.
listenHost: 0.0.0.0
# `--grace`. Kubernetes waits 5 s longer.
graceSeconds: 10
logFormat: json

# These go into the pod or its container as they are.
env: []
envFrom: []
volumes: []
volumeMounts: []
serviceAccountName: ""
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
podLabels: {}
podAnnotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "7462"
# Add runAsUser or supplementalGroups if the image's user cannot read your data. There is no fsGroup,
# since Kubernetes would change the group of every file on a writable volume.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
