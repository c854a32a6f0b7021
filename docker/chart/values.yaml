# Required: shardfeed, shardfeed-python or your extension of it, in a registry of yours.
image: ""
imagePullSecrets: []

# Required: the text of the TOML file of `shardfeed serve --config`, as from
# `--set-file config=shardfeed.toml`. Write its paths in full. The chart's flags beat its `listen`,
# `admin`, `grace` and `log_format`. A change replaces the pods, unless `reload` is on.
config: ""
# A new pod is not ready until all its datasets are, so a rollout that breaks one stops. A dataset's
# own `required` key wins.
required: true
# A change of `config` leaves the pods running. docker/reload then makes them read it.
reload: false

# One of token.secret, clients.secret, clientCa.secret and insecure is required. The Secrets must
# exist in the release's namespace. A change to one reaches the running pods.
token:
  secret: ""
  # Each line of it is a valid token.
  key: token
clients:
  # Each key becomes the file /etc/shardfeed/clients/KEY, for `token_file` in `[clients.NAME]`.
  secret: ""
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
# Of /tmp, which is also the images' HOME. It is writable for your dataset's code. The root is not.
tmpSize: 1Gi
# Keeps indexes, recoded blocks and copies of remote objects.
cache:
  # The volume's limit in GiB, of which the cache takes nine tenths. With 0 there is no volume, and
  # no cache unless `config` or `env` names its folder.
  sizeGi: 10
  # A PersistentVolumeClaim that replicas and `shardfeed prepare` share, in place of the node's disk.
  claim: ""

# How long a new pod must be ready before an old one is stopped. Trainers have to find it first:
# cluster DNS caches for 30 s, and a trainer looks the name up every 5 s.
minReadySeconds: 40
# The Deployment's. No old pod stops before a new one works, which needs room for the extra pods.
strategy:
  rollingUpdate:
    maxSurge: 25%
    maxUnavailable: 0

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

# Needs the Prometheus Operator.
monitoring:
  # A PodMonitor that scrapes every pod.
  podMonitor: false
  # A PrometheusRule with the alerts of docs/deployment.md. Needs podMonitor.
  alerts: false
  # For both objects: the labels by which your Prometheus selects them.
  labels: {}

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
