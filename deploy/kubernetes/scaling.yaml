# A pod's CPU says little of its GPU, so this follows the requests in flight. ../monitoring/adapter.yaml supplies them.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: vkserve
  labels: { app.kubernetes.io/name: vkserve }
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: vkserve }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: { name: vkserve_requests_in_flight }
        # Find with `vkserve bench` how many callers a replica takes within your latency, and stay under that.
        target: { type: AverageValue, averageValue: "16" }
  behavior:
    scaleDown:
      policies: [{ type: Pods, value: 1, periodSeconds: 120 }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vkserve
  labels: { app.kubernetes.io/name: vkserve }
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: vkserve }
