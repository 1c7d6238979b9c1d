{{- $name := include "nsqshard.name" . }}
{{- $labels := merge (include "nsqshard.labels" . | fromYaml) .Values.monitoring.labels | toYaml }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "nsqshard.selector" . | nindent 6 }}
  endpoints:
    - {port: admin, path: /metrics, interval: {{ .Values.monitoring.interval }}}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml"
    | replace "job=\"nsqshard\"" (include "nsqshard.series" .)
    | replace "docs/runbook.md" .Values.monitoring.runbookUrl
    | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels:
    grafana_dashboard: "1"
    {{- include "nsqshard.labels" . | nindent 4 }}
data:
  nsqshard.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
