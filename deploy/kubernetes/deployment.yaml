apiVersion: apps/v1
kind: Deployment
metadata:
  name: vkserve
  labels: { app.kubernetes.io/name: vkserve }
spec:
  # The autoscaler sets the number of replicas. An update takes them one at a time, and needs no spare GPU.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: vkserve }
  template:
    metadata:
      labels: { app.kubernetes.io/name: vkserve }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Longer than the drain's delay and timeout together.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: vkserve }
      containers:
        - name: vkserve
          image: vkserve
          args:
            - serve
            - /models
            - --watch
            - --device=gpu
            - --http=0.0.0.0:8000
            - --grpc=0.0.0.0:8001
            # Requests still arrive until every node has dropped the pod from the service.
            - --drain-delay=5s
            - --drain-timeout=30s
            - --log=json
          env:
            # Without this secret anyone who reaches the pod may infer, and nobody may load or unload.
            - name: VKSERVE_TOKEN
              valueFrom:
                secretKeyRef: { name: vkserve, key: token, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
          # The server is live while its models load, so only opening the devices counts against this minute.
          startupProbe:
            httpGet: { path: /v2/health/live, port: http }
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /v2/health/live, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { memory: 4Gi, nvidia.com/gpu: "1" }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            readOnlyRootFilesystem: true
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: cache, mountPath: /home/vkserve/.cache }
      volumes:
        # Your claim, which several nodes must be able to read at once.
        - name: models
          persistentVolumeClaim: { claimName: models, readOnly: true }
        - name: cache
          emptyDir: {}
