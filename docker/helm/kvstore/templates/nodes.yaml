{{- $name := include "kvstore.name" . }}
{{- $daemon := eq .Values.mode "DaemonSet" }}
{{- $drives := until (include "kvstore.driveCount" . | int) }}
{{- $ram := include "kvstore.mebibytes" .Values.ram | int64 }}
{{- /* By default, the node has at most a shard for each two drives. */}}
{{- $shards := (.Values.settings).shards | default (div (len $drives) 2) | int }}
{{- $shardMemory := ternary (mul $shards 128) 0 (gt $shards 1) }}
{{- /* The arena, a full index, and the processes of the node, its shards and a drain. */}}
{{- $memory := printf "%dMi" (add $ram (max 256 (div $ram 4)) 512 $shardMemory) }}
{{- $drain := int .Values.drain.seconds }}
apiVersion: apps/v1
kind: {{ .Values.mode }}
metadata:
  name: {{ $name }}
  labels: {{- include "kvstore.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kvstore.labels" . | nindent 6 }}
  {{- if not $daemon }}
  serviceName: {{ $name }}
  replicas: {{ int .Values.replicas }}
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    {{- range $drives }}
    - metadata: {name: drive{{ . }}}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $.Values.drives.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $.Values.drives.size }}}
    {{- end }}
  {{- end }}
  template:
    metadata:
      labels: {{- include "kvstore.labels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # Their variables would begin with KVSTORE_ too.
      enableServiceLinks: false
      # After a drain, the node writes out what is only in RAM, for up to 20 s.
      terminationGracePeriodSeconds: {{ add $drain 30 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- if $daemon }}
      # Kubernetes makes host paths as root's, and fsGroup does not reach them.
      initContainers:
        - name: own-folders
          image: {{ quote .Values.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [chown, "10001:10001", /run/kvstore{{ range $drives }}, /drives/{{ . }}{{ end }}]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/kvstore}
            {{- range $drives }}
            - {name: drive{{ . }}, mountPath: /drives/{{ . }}}
            {{- end }}
      {{- else }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "kvstore.labels" . | nindent 14 }}
      {{- end }}
      containers:
        - name: node
          image: {{ quote .Values.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          env: {{- include "kvstore.environment" . | trim | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: tcp, containerPort: 7401}
            - {name: metrics, containerPort: 9400}
          resources:
            requests: {cpu: {{ quote .Values.cpu }}, memory: {{ $memory }}}
            limits: {memory: {{ $memory }}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Over HTTP, since a gRPC probe cannot do TLS. /healthz answers during recovery too.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 30
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- if $drain }}
          lifecycle:
            preStop:
              exec:
                command:
                  - timeout
                  - {{ quote $drain }}
                  - kvstore
                  - drain
                  - 127.0.0.1:7400
                  {{- with .Values.drain.copies }}
                  - --replicas={{ int . }}
                  {{- end }}
                  # Short, for when no other node will take them.
                  - --patience=15
          {{- end }}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            {{- if $daemon }}
            - {name: socket, mountPath: /run/kvstore}
            {{- end }}
            {{- range $drives }}
            - {name: drive{{ . }}, mountPath: /drives/{{ . }}}
            {{- end }}
      volumes:
        - name: secrets
          secret: {secretName: {{ include "kvstore.secret" . | quote }}, defaultMode: 288}  # 0440
        {{- if $daemon }}
        - name: socket
          hostPath: {path: /run/kvstore, type: DirectoryOrCreate}
        {{- range $number, $path := .Values.drives.hostPaths }}
        - name: drive{{ $number }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
        {{- end }}
