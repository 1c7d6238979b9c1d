apiVersion: v1
kind: Service
metadata:
  name: {{ include "nsqshard.name" . }}
  labels: {{- include "nsqshard.labels" . | nindent 4 }}
spec:
  # With the nsq handler, a member is not ready until a consumer has found it through /lookup.
  publishNotReadyAddresses: true
  selector: {{- include "nsqshard.selector" . | nindent 4 }}
  ports:
    - {name: admin, port: {{ .Values.adminPort }}, targetPort: admin}
