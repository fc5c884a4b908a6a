# A small chat model on a laptop. Two virtual CPU devices run the same sharded program as two GPUs would.
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
tensor-parallel-size: 2
max-model-len: 2048
max-num-seqs: 16
