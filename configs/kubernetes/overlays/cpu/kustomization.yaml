# SmolLM2-135M in two pipeline stages on two pods, with no GPU. It tries multi-node serving on any cluster.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
components: [../../components/two-hosts]
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --model=HuggingFaceTB/SmolLM2-135M-Instruct}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --device=cpu}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --pipeline-parallel-size=2}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --max-model-len=4096}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --kv-offloading-size=4}
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {cpu: 1, memory: 6Gi}
          limits: {memory: 6Gi}
      - {op: replace, path: /spec/volumeClaimTemplates/0/spec/resources/requests/storage, value: 2Gi}
