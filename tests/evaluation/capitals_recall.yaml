# An lm-eval task that needs generation. scripts/check-release runs it.
task: capitals_recall
dataset_path: json
dataset_kwargs: { data_files: { test: capitals.jsonl } }
test_split: test
output_type: generate_until
doc_to_text: "The capital of Greece is Athens.\nThe capital of {{country}} is"
doc_to_target: " {{capital}}"
generation_kwargs: { until: [".", ","], max_gen_toks: 8, do_sample: false }
metric_list: [{ metric: exact_match }]
