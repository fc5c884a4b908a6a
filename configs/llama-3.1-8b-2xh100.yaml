# Llama-3.1-8B on two H100s. The model is gated: set HF_TOKEN.
model: meta-llama/Llama-3.1-8B-Instruct
served-model-name: llama31-8b
device: cuda
tensor-parallel-size: 2
max-model-len: 16000
