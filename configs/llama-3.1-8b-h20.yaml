# Llama-3.1-8B on one H20, with long requests and few of them at once. The model is gated: set HF_TOKEN.
model: meta-llama/Llama-3.1-8B-Instruct
served-model-name: llama31-8b
device: cuda
max-model-len: 32768
max-num-seqs: 32
