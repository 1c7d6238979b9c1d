# The defaults. Start from values-dev.yaml, values-staging.yaml or values-prod.yaml.

image:
  repository: nsqshard
  tag: ""                      # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 3                    # one leads; unused with autoscaling
adminPort: 4180

# nsqshard.yaml, as in docs/configuration.md. The chart adds admin.listen, and the paths for `secrets` and `tls`.
config:
  drain_timeout: 15s
  log:
    format: json

# Each is {name: SECRET, key: KEY}. They are mounted as files, so rotation needs no restart.
secrets:
  adminToken: {}
  etcdPassword: {}
  nsqAuthSecret: {}

# Each is {name: SECRET}, which holds ca.crt. With `mutual: true` it holds tls.crt and tls.key too.
tls:
  etcd: {}
  nsq: {}
  handler: {}

# Your handler, as a container spec. It starts before the member, and is stopped only after the member has exited.
sidecar: {}
sidecarShutdownSeconds: 10     # added to the grace period

resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 1Gi}        # fits the default window and recovery sizes

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:               # also the sidecar's, unless it has its own
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

disruptionBudget:
  enabled: true
  maxUnavailable: 1
spreadOver: [kubernetes.io/hostname]    # node labels
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
serviceAccountName: ""
podAnnotations: {}
podLabels: {}
env: []
volumes: []
volumeMounts: []

monitoring:
  labels: {}                   # those by which your Prometheus selects monitors and rules
  serviceMonitor: false
  interval: 15s
  rules: false
  runbookUrl: docs/runbook.md  # where the alerts link to
  dashboard: false             # a ConfigMap labelled grafana_dashboard

autoscaling:
  kind: none                   # none | hpa | keda
  minReplicas: 3
  maxReplicas: 16              # capped at config.shards.count + 1
  backlogPerPod: 1000
  scaleDownAfterSeconds: 300
  prometheusUrl: ""            # for keda
