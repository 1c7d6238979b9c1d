{{- $scaling := .Values.autoscaling }}
{{- if ne $scaling.kind "none" }}
{{- $name := include "nsqshard.name" . }}
{{- $shards := required "autoscaling needs config.shards.count" (dig "shards" "count" nil .Values.config) }}
{{- /* One owner per shard, and the leader. Any further pod would be idle. */}}
{{- $max := min $scaling.maxReplicas (add1 $shards) }}
{{- $min := min $scaling.minReplicas $max }}
{{- $behavior := dict "scaleDown" (dict
  "stabilizationWindowSeconds" $scaling.scaleDownAfterSeconds
  "policies" (list (dict "type" "Pods" "value" 1 "periodSeconds" 60))) | toYaml }}
{{- if eq $scaling.kind "hpa" }}
{{- if not .Values.monitoring.rules }}
{{- fail "autoscaling.kind hpa reads a recorded metric: set monitoring.rules" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- include "nsqshard.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ $min }}
  maxReplicas: {{ $max }}
  behavior: {{- $behavior | nindent 4 }}
  metrics:
    - type: External
      external:
        metric:
          name: nsqshard:backlog_messages:sum
          selector:
            matchLabels: {job: {{ $name }}}
        target: {type: AverageValue, averageValue: "{{ int $scaling.backlogPerPod }}"}
{{- else }}
{{- $series := include "nsqshard.series" . }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "nsqshard.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ $min }}
  maxReplicaCount: {{ $max }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- $behavior | nindent 8 }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling.kind keda needs autoscaling.prometheusUrl" $scaling.prometheusUrl | quote }}
        query: {{ printf "sum(nsqshard_source_backlog_messages{%s} or nsqshard_shard_backlog_messages{%s})" $series $series | quote }}
        threshold: "{{ int $scaling.backlogPerPod }}"
        # With no leader the backlog is unknown, not zero.
        ignoreNullValues: "false"
{{- end }}
{{- end }}
