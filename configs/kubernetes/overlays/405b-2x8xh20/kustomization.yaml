# Llama-3.1-405B on two hosts of eight H20s, joined by RDMA. Without RDMA, use -tp 8 -pp 2.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
components: [../../components/two-hosts]
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --model=meta-llama/Llama-3.1-405B-Instruct}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --device=cuda}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tensor-parallel-size=16}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --kv-offloading-size=768}
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {cpu: 32, memory: 640Gi}
          limits: {memory: 640Gi, nvidia.com/gpu: 8, rdma/rdma_shared_device_a: 1}
      - op: add
        path: /spec/template/spec/nodeSelector
        value: {nvidia.com/gpu.product: NVIDIA-H20}
      - op: add
        path: /spec/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      - {op: replace, path: /spec/volumeClaimTemplates/0/spec/resources/requests/storage, value: 1Ti}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: NCCL_DEBUG, value: WARN}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: NCCL_SOCKET_IFNAME, value: eth0}
      # RDMA pins memory. A user other than root gets an added capability only from a file that carries it, which
      # counts as privilege escalation. The image's with-ipc-lock is that file, and passes it on to the engine.
      - op: add
        path: /spec/template/spec/containers/0/securityContext/capabilities/add
        value: [IPC_LOCK]
      - op: replace
        path: /spec/template/spec/containers/0/securityContext/allowPrivilegeEscalation
        value: true
      - op: add
        path: /spec/template/spec/containers/0/command/0
        value: with-ipc-lock
