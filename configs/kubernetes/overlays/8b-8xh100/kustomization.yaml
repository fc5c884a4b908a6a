# Llama-3.1-8B as eight replicas, one on each H100 of a host.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --model=meta-llama/Llama-3.1-8B-Instruct}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --device=cuda}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --data-parallel-size=8}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --kv-offloading-size=640}
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {cpu: 32, memory: 768Gi}
          limits: {memory: 768Gi, nvidia.com/gpu: 8}
      - op: add
        path: /spec/template/spec/nodeSelector
        value: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
      - op: add
        path: /spec/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
