apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata:
  name: vkserve
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  # KServe's own runtimes claim ONNX and Paddle, so a service asks for this one by name.
  supportedModelFormats:
    - { name: onnx, version: "1" }
    - { name: paddle, version: "2" }
    - { name: ncnn, version: "1", autoSelect: true }
    - { name: mnn, version: "1", autoSelect: true }
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: vkserve:0.1.0
      args:
        - serve
        - "{{.Name}}=/mnt/models"
        - --http=0.0.0.0:8080
        - --grpc=0.0.0.0:9000
        - --strict-readiness
        - --drain-delay=5s
        - --drain-timeout=20s
        - --log=json
      readinessProbe:
        httpGet: { path: /v2/health/ready, port: 8080 }
        periodSeconds: 2
        timeoutSeconds: 2
      resources:
        requests: { cpu: "1", memory: 2Gi }
        limits: { cpu: "2", memory: 2Gi }
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
