# An lm-eval task that needs log-likelihoods. scripts/check-release runs it.
task: capitals_choice
dataset_path: json
dataset_kwargs: { data_files: { test: capitals.jsonl } }
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{ metric: acc }]
