# No dashboard. metrics.jsonl and train.log are still written.
{}
