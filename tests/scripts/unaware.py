"""A training script that has never heard of the package. With SFT=1 it trains a LoRA adapter with TRL."""

import atexit
import os
import time

import deepspeed
import torch
import transformers

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
atexit.register(time.sleep, 0.2)  # gloo's threads can abort the interpreter's shutdown


class Stop(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == int(os.environ["STOP"])


resume = os.environ.get("RESUME") == "1"
sft = os.environ.get("SFT") == "1"
torch.manual_seed(0)
rows = torch.randint(2, 53, (48, 6)).tolist()
# A LoRA checkpoint leaves out the base, which must then be the same.
torch.manual_seed(1 if sft else 1 + resume)
sizes = {"hidden_size": 12, "intermediate_size": 19, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=53, **sizes))
torch.manual_seed(1 + resume)
if sft:
    import datasets
    import peft
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(53)}, unk_token="0"))
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"]))
    (args,) = transformers.HfArgumentParser(trl.SFTConfig).parse_args_into_dataclasses()
    trainer = trl.SFTTrainer(
        model,
        args,
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0"),
        callbacks=[Stop()],
    )
else:
    (args,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[Stop()])
trainer.train(resume_from_checkpoint=resume)
assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
