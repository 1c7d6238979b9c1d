{{- define "nsqshard.name" -}}
{{- $name := contains "nsqshard" .Release.Name | ternary .Release.Name (print .Release.Name "-nsqshard") -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "nsqshard.selector" -}}
app.kubernetes.io/name: nsqshard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "nsqshard.labels" -}}
{{ include "nsqshard.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* This release's series. The Prometheus operator names a job after its Service. */}}
{{- define "nsqshard.series" -}}
namespace="{{ .Release.Namespace }}", job="{{ include "nsqshard.name" . }}"
{{- end }}

{{/* The nsq handler's port, if it listens on every address of the pod. */}}
{{- define "nsqshard.handlerPort" -}}
{{- $handler := .Values.config.handler | default dict -}}
{{- $listen := get $handler "listen" | toString -}}
{{- if and (eq (get $handler "type") "nsq") (regexMatch `^(0\.0\.0\.0|\[::\]):[0-9]+$` $listen) -}}
  {{- regexFind "[0-9]+$" $listen -}}
{{- end -}}
{{- end }}

{{/* nsqshard.yaml: the user's settings, and those that must agree with the pod. [::] serves a pod of either IP family. */}}
{{- define "nsqshard.config" -}}
{{- $config := deepCopy .Values.config -}}
{{- $_ := required "config.cluster is required: start from values-dev.yaml" $config.cluster -}}
{{- $_ = required "config.etcd.endpoints is required" (dig "etcd" "endpoints" "" $config) -}}
{{- if dig "admin" "listen" "" $config -}}
  {{- fail "set adminPort instead of config.admin.listen" -}}
{{- end -}}
{{- $_ = merge $config (dict "admin" (dict "listen" (printf "[::]:%d" (int .Values.adminPort)))) -}}

{{- $settings := dict "adminToken" "admin.token" "etcdPassword" "etcd.password" "nsqAuthSecret" "nsq.auth_secret" -}}
{{- range $secret, $setting := $settings -}}
  {{- $path := split "." $setting -}}
  {{- $given := dig $path._0 $path._1 nil $config -}}
  {{- if and $given (not (kindIs "map" $given)) -}}
    {{- fail (printf "config.%s would be readable in the ConfigMap: use secrets.%s" $setting $secret) -}}
  {{- end -}}
  {{- if get $.Values.secrets $secret -}}
    {{- $file := dict "file" (print "/run/nsqshard/" $secret) -}}
    {{- $_ = mergeOverwrite $config (dict $path._0 (dict $path._1 $file)) -}}
  {{- end -}}
{{- end -}}

{{- $handler := get $config "handler" | default dict -}}
{{- with include "nsqshard.handlerPort" . -}}
  {{- $_ = set $handler "listen" (print "[::]:" .) -}}
{{- end -}}
{{- $headers := get $handler "headers" | default dict | keys | join " " | lower -}}
{{- if or (contains "authorization" $headers) (regexMatch "://[^/]*@" (get $handler "url")) -}}
  {{- fail "the handler's credentials would be readable in the ConfigMap: set NSQSHARD_HANDLER__HEADERS__AUTHORIZATION in env, from a secretKeyRef" -}}
{{- end -}}

{{- range $section, $secret := .Values.tls -}}
  {{- if $secret -}}
    {{- $folder := print "/run/nsqshard/" $section -}}
    {{- $files := dict "ca_file" (print $folder "/ca.crt") -}}
    {{- if $secret.mutual -}}
      {{- $_ = merge $files (dict "cert_file" (print $folder "/tls.crt") "key_file" (print $folder "/tls.key")) -}}
    {{- end -}}
    {{- $_ = mergeOverwrite $config (dict $section (dict "tls" $files)) -}}
  {{- end -}}
{{- end -}}
{{- toYaml $config -}}
{{- end }}

{{/* The sources of the volume at /run/nsqshard. */}}
{{- define "nsqshard.secretSources" -}}
{{- range $file, $secret := .Values.secrets }}
{{- if $secret }}
- secret:
    name: {{ required (printf "secrets.%s.name is required" $file) $secret.name | quote }}
    items:
      - {key: {{ required (printf "secrets.%s.key is required" $file) $secret.key | quote }}, path: {{ $file }}}
{{- end }}
{{- end }}
{{- range $section, $secret := .Values.tls }}
{{- if $secret }}
- secret:
    name: {{ required (printf "tls.%s.name is required" $section) $secret.name | quote }}
    items:
      - {key: ca.crt, path: {{ $section }}/ca.crt}
      {{- if $secret.mutual }}
      - {key: tls.crt, path: {{ $section }}/tls.crt}
      - {key: tls.key, path: {{ $section }}/tls.key}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Changes only with the settings that need a restart: not with those that reload, or that a reshard applies. */}}
{{- define "nsqshard.restartChecksum" -}}
{{- $config := omit (include "nsqshard.config" . | fromYaml) "drain_timeout" "jobs" -}}
{{- $live := dict
  "log" (list "level")
  "handler" (list "concurrency" "max_attempts" "backoff" "max_backoff" "timeout" "unavailable_after" "url" "health_url" "headers" "rate" "traceparent")
  "shards" (list "count")
  "source" (list "key")
  "nsq" (list "nsqd") -}}
{{- $handler := get $config "handler" | default dict -}}
{{- if kindIs "map" (get $handler "batch") -}}
  {{- $_ := set $handler "batch" true -}}
{{- end -}}
{{- range $section, $settings := $live -}}
  {{- range $settings -}}
    {{- $_ := unset (get $config $section | default dict) . -}}
  {{- end -}}
{{- end -}}
{{- toJson $config | sha256sum -}}
{{- end }}

{{/* Takes a setting's name and its value. */}}
{{- define "nsqshard.seconds" -}}
{{- $duration := last . | toString -}}
{{- if not (regexMatch "^([0-9]+(ms|s|m|h) ?)+$" $duration) -}}
  {{- fail (printf "config.%s must be written like 500ms, 15s or 1m30s, not %s" (first .) $duration) -}}
{{- end -}}
{{- $units := dict "ms" 1 "s" 1000 "m" 60000 "h" 3600000 -}}
{{- $ms := 0 -}}
{{- range regexFindAll "[0-9]+[a-z]+" $duration -1 -}}
  {{- $ms = add $ms (mul (regexFind "[0-9]+" . | atoi) (get $units (regexFind "[a-z]+" .))) -}}
{{- end -}}
{{- div (add $ms 999) 1000 -}}
{{- end }}

{{/* A member exits within 10 s of its drain and its demotion. Only then is the sidecar told to stop. */}}
{{- define "nsqshard.gracePeriod" -}}
{{- $drain := include "nsqshard.seconds" (list "drain_timeout" (.Values.config.drain_timeout | default "15s")) -}}
{{- $leadership := .Values.config.leadership | default dict -}}
{{- $demotion := empty $leadership.on_demote | ternary "0s" ($leadership.demote_timeout | default "5s") -}}
{{- $demotion = include "nsqshard.seconds" (list "leadership.demote_timeout" $demotion) -}}
{{- add (max (atoi $drain) (atoi $demotion)) 15 (empty .Values.sidecar | ternary 0 .Values.sidecarShutdownSeconds) -}}
{{- end }}
