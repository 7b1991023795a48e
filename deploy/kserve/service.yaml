# Serves the one model under storageUri as /v2/models/resnet.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: resnet
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 4
    model:
      runtime: vkserve
      modelFormat: { name: onnx }
      protocolVersion: v2
      storageUri: pvc://models/resnet
      # These follow the runtime's. Without a GPU, `--device=gpu` fails where the default would use the CPU.
      args: [--device=gpu, --precision=f16]
      resources:
        limits: { nvidia.com/gpu: "1" }
