"""An Accelerate loop built as diffusers' examples are: OUTPUT STEPS. It knows nothing of unified_ckpt.

One optimizer trains two models, one of which has an EMA. Hooks save and load them, and only the main process saves.
"""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel
from transformers import BertModel

GLOBAL_BATCH, SAVE_STEPS, SCHEDULE_STEPS = 6, 2, 6
output, last_step = Path(sys.argv[1]), int(sys.argv[2])
accelerator = Accelerator(cpu=True)
ranks = accelerator.num_processes

torch.manual_seed(ranks)  # so that a resume on other ranks starts from other weights
blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [5]}
sizes = {"sample_size": 4, "layers_per_block": 1, "norm_num_groups": 1, "add_attention": False}
unet = UNet2DModel(**blocks, **sizes, class_embed_type="identity")
text_encoder = BertModel.from_pretrained("encoder", add_pooling_layer=False)
ema = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=unet.config)
noising = DDPMScheduler()


def subfolder(folder, model):
    return Path(folder, "unet" if isinstance(model, UNet2DModel) else "text_encoder")


def save_models(models, weights, folder):
    if accelerator.is_main_process:
        ema.save_pretrained(Path(folder, "unet_ema"))
        for model in map(accelerator.unwrap_model, models):
            model.save_pretrained(subfolder(folder, model))
            weights.pop()


def load_models(models, folder):
    ema.load_state_dict(EMAModel.from_pretrained(Path(folder, "unet_ema"), UNet2DModel).state_dict())
    while models:
        model = accelerator.unwrap_model(models.pop())
        options = {} if isinstance(model, UNet2DModel) else {"add_pooling_layer": False}
        model.load_state_dict(type(model).from_pretrained(subfolder(folder, model), **options).state_dict())


def loss_at(step):
    """The batch and its noise follow from the step, so they are the same on any number of ranks."""
    chance = torch.Generator().manual_seed(step)
    batch = (
        torch.randn(GLOBAL_BATCH, 3, 4, 4, generator=chance),
        torch.randn(GLOBAL_BATCH, 3, 4, 4, generator=chance),
        torch.randint(1000, [GLOBAL_BATCH], generator=chance),
        torch.randint(50, [GLOBAL_BATCH, 4], generator=chance),
    )
    images, noise, times, captions = (values[accelerator.process_index :: ranks] for values in batch)
    caption = text_encoder(captions).last_hidden_state[:, 0]
    return torch.nn.functional.mse_loss(unet(noising.add_noise(images, noise, times), times, caption).sample, noise)


accelerator.register_save_state_pre_hook(save_models)
accelerator.register_load_state_pre_hook(load_models)
optimizer = torch.optim.AdamW([*unet.parameters(), *text_encoder.parameters()], lr=0.01, eps=1e-4)
schedule = get_scheduler("cosine", optimizer, num_warmup_steps=0, num_training_steps=SCHEDULE_STEPS * ranks)
unet, text_encoder, optimizer, schedule = accelerator.prepare(unet, text_encoder, optimizer, schedule)

first_step = max((int(folder.name.split("-")[1]) for folder in output.glob("checkpoint-*")), default=0)
if first_step:
    accelerator.load_state(output / f"checkpoint-{first_step}")

losses = {}
for step in range(first_step + 1, last_step + 1):
    loss = loss_at(step)
    accelerator.backward(loss)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    ema.step(unet.parameters())
    losses[step] = accelerator.reduce(loss.detach(), "mean").item()
    if step % SAVE_STEPS == 0 and accelerator.is_main_process:
        accelerator.save_state(output / f"checkpoint-{step}")

accelerator.wait_for_everyone()
if accelerator.is_main_process:
    assert isinstance(unet, torch.nn.parallel.DistributedDataParallel)
    ema.copy_to(unet.parameters())
    accelerator.unwrap_model(unet).save_pretrained(output / "unet")
    (output / "losses.json").write_text(json.dumps(losses))
accelerator.end_training()
