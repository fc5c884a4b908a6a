# Llama-3.1-8B on two H100s.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --model=meta-llama/Llama-3.1-8B-Instruct}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --device=cuda}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tensor-parallel-size=2}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --kv-offloading-size=160}
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {cpu: 8, memory: 192Gi}
          limits: {memory: 192Gi, nvidia.com/gpu: 2}
      - op: add
        path: /spec/template/spec/nodeSelector
        value: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
      - op: add
        path: /spec/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
