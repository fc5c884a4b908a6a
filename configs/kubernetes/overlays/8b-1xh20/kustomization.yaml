# Llama-3.1-8B on one H20.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --model=meta-llama/Llama-3.1-8B-Instruct}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --device=cuda}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --kv-offloading-size=96}
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {cpu: 4, memory: 128Gi}
          limits: {memory: 128Gi, nvidia.com/gpu: 1}
      - op: add
        path: /spec/template/spec/nodeSelector
        value: {nvidia.com/gpu.product: NVIDIA-H20}
      - op: add
        path: /spec/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
