apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "nsqshard.name" . }}
  labels: {{- include "nsqshard.labels" . | nindent 4 }}
data:
  nsqshard.yaml: |
    {{- include "nsqshard.config" . | nindent 4 }}
