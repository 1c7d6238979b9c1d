{{- $secretSources := include "nsqshard.secretSources" . | trim -}}
{{- $handler := .Values.config.handler | default dict -}}
{{- $handlerPort := include "nsqshard.handlerPort" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "nsqshard.name" . }}
  labels: {{- include "nsqshard.labels" . | nindent 4 }}
spec:
  {{- if eq .Values.autoscaling.kind "none" }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "nsqshard.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "nsqshard.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: nsqshard
        checksum/restart-settings: {{ include "nsqshard.restartChecksum" . | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      terminationGracePeriodSeconds: {{ include "nsqshard.gracePeriod" . }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" "serviceAccountName" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- with .Values.spreadOver }}
      topologySpreadConstraints:
        {{- range . }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "nsqshard.selector" $ | nindent 14 }}
        {{- end }}
      {{- end }}
      {{- with .Values.sidecar }}
      {{- $sidecar := dict "name" "handler" "securityContext" $.Values.securityContext }}
      {{- range $field, $value := . }}
      {{- $_ := set $sidecar $field $value }}
      {{- end }}
      # The kubelet stops a restartable init container after the main one, so the handler outlives the drain.
      initContainers: {{- set $sidecar "restartPolicy" "Always" | list | toYaml | nindent 8 }}
      {{- end }}
      containers:
        - name: nsqshard
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          workingDir: /etc/nsqshard
          args: [run, --id, $(POD_NAME)]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- if and $handlerPort (not $handler.advertise) }}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: NSQSHARD_HANDLER__ADVERTISE
              value: $(POD_IP):{{ $handlerPort }}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: admin, containerPort: {{ .Values.adminPort }}}
          # /healthz asks nothing of etcd or nsqd, so their loss restarts no pod.
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          # No subPath: such a mount never sees a changed ConfigMap or Secret.
          volumeMounts:
            - {name: config, mountPath: /etc/nsqshard, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $secretSources }}
            - {name: secrets, mountPath: /run/nsqshard, readOnly: true}
            {{- end }}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "nsqshard.name" . }}}
        - name: tmp
          emptyDir: {}
        {{- with $secretSources }}
        - name: secrets
          projected:
            sources: {{- . | nindent 14 }}
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
