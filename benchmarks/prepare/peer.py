"""datatrove's tokenizer with its shuffle, as a program: TOKENIZER_FILE END_TOKEN INPUT OUTPUT WORKERS."""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    tokenizer, end, source, out, workers = sys.argv[1:]
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each worker has one core
    steps = [JsonlReader(source), DocumentTokenizer(f"{out}/data", tokenizer_name_or_path=tokenizer, eos_token=end)]
    LocalPipelineExecutor(steps, tasks=int(workers), workers=int(workers), logging_dir=f"{out}/logs").run()
