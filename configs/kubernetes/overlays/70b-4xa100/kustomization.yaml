# Llama-3.1-70B in four pipeline stages on four A100-80GB. With NVLink, --tensor-parallel-size=4 is faster for each stream.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --model=meta-llama/Llama-3.1-70B-Instruct}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --device=cuda}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --pipeline-parallel-size=4}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --kv-offloading-size=192}
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {cpu: 16, memory: 288Gi}
          limits: {memory: 288Gi, nvidia.com/gpu: 4}
      - op: add
        path: /spec/template/spec/nodeSelector
        value: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}
      - op: add
        path: /spec/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      - {op: replace, path: /spec/volumeClaimTemplates/0/spec/resources/requests/storage, value: 200Gi}
