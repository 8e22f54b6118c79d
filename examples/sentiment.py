"""Tunes distilgpt2 towards positive sentiment with TRL: Lion beside torch's AdamW.

    python examples/sentiment.py grpo
    python examples/sentiment.py ppo      # needs TRL 1.12, the last release with PPO

The reward is the probability of "positive" under DistilBERT fine-tuned on SST-2. Each optimizer runs in a
process of its own, so that its peak memory is its own. The reward curves are saved as a PNG.
"""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import torch
from datasets import Dataset
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, set_seed
from transformers.trainer_callback import PrinterCallback

import ravine

POLICY = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SUBJECTS = [
    "The movie",
    "The hotel",
    "The food",
    "This book",
    "The service",
    "My day",
    "The game",
    "The show",
]
PROMPTS = [f"{subject} {verb}" for subject, verb in itertools.product(SUBJECTS, ["was", "is", "felt", "has"])]
BATCH, NEW_TOKENS, KL_WEIGHT = 16, 10, 0.02
ADAMW_LR = 3e-5
# The name and the lr of each run.
RUNS = {
    "torch-adamw": ("torch", ADAMW_LR),
    "lion": ("lion", ADAMW_LR / 3),
    "lion8bit": ("lion8bit", ADAMW_LR / 3),
    "lion-undivided": ("lion", ADAMW_LR),
}


class Judge(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(JUDGE)
        self.classifier = AutoModelForSequenceClassification.from_pretrained(JUDGE).eval()

    @torch.no_grad()
    def forward(self, texts):
        inputs = self.tokenizer(texts, padding=True, return_tensors="pt").to(self.classifier.device)
        return self.classifier(**inputs).logits.softmax(-1)[:, self.classifier.config.label2id["POSITIVE"]]


class TokenJudge(torch.nn.Module):
    """The judge in the shape that PPOTrainer wants: a backbone over the policy's tokens, and a score head."""

    base_model_prefix = "backbone"

    def __init__(self, tokenizer):
        super().__init__()
        self.tokenizer, self.judge, self.score = tokenizer, Judge(), torch.nn.Identity()

    def backbone(self, input_ids, **_):
        rewards = self.judge(self.tokenizer.batch_decode(input_ids, skip_special_tokens=True))
        return SimpleNamespace(hidden_states=[rewards[:, None, None].expand(*input_ids.shape, 1)])


def make_optimizer(name, model, args):
    if name == "torch":
        return torch.optim.AdamW(model.parameters(), lr=args.learning_rate, weight_decay=0, fused=True)
    return ravine.for_trainer(name, model, args, betas=(0.9, 0.99))


def grpo_trainer(name, policy, tokenizer, steps, **common):
    from trl import GRPOConfig, GRPOTrainer

    judge = Judge()

    def sentiment(prompts, completions, **_):
        return judge([start + end for start, end in zip(prompts, completions, strict=True)]).tolist()

    args = GRPOConfig(
        max_steps=steps, num_generations=4, max_completion_length=NEW_TOKENS, beta=KL_WEIGHT, **common
    )
    trainer = GRPOTrainer(
        model=policy,
        args=args,
        reward_funcs=sentiment,
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=tokenizer,
        optimizers=(make_optimizer(name, policy, args), None),
    )
    return trainer, "reward"


def ppo_trainer(name, policy, tokenizer, steps, **common):
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    value = AutoModelForSequenceClassification.from_pretrained(POLICY, num_labels=1)
    torch.nn.init.zeros_(value.score.weight)
    args = PPOConfig(
        total_episodes=steps * BATCH,
        num_ppo_epochs=1,
        response_length=NEW_TOKENS,
        temperature=1.0,
        kl_coef=KL_WEIGHT,
        num_sample_generations=0,
        **common,
    )
    prompts = Dataset.from_dict({"input_ids": tokenizer(PROMPTS)["input_ids"]})
    trainer = PPOTrainer(
        args=args,
        processing_class=tokenizer,
        model=policy,
        ref_model=None,
        reward_model=TokenJudge(tokenizer),
        value_model=value,
        train_dataset=prompts,
        eval_dataset=prompts,
        # One optimizer trains both the policy and the value model.
        optimizers=(make_optimizer(name, torch.nn.ModuleList([policy, value]), args), None),
    )
    return trainer, "objective/scores"


def train(algorithm, run, steps, seed):
    """The mean reward at each step, the process's peak memory in bytes, and a sample."""
    set_seed(seed)
    name, lr = RUNS[run]
    tokenizer = AutoTokenizer.from_pretrained(POLICY, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    policy = AutoModelForCausalLM.from_pretrained(POLICY)
    with tempfile.TemporaryDirectory() as folder:
        trainer, reward_key = {"grpo": grpo_trainer, "ppo": ppo_trainer}[algorithm](
            name,
            policy,
            tokenizer,
            steps,
            output_dir=folder,
            learning_rate=lr,
            lr_scheduler_type="constant",
            per_device_train_batch_size=BATCH,
            seed=seed,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    prompt = tokenizer(PROMPTS[0], return_tensors="pt")
    sample = policy.eval().generate(
        **prompt, max_new_tokens=NEW_TOKENS, do_sample=True, pad_token_id=tokenizer.pad_token_id
    )
    rewards = [entry[reward_key] for entry in trainer.state.log_history if reward_key in entry]
    return rewards, peak, tokenizer.decode(sample[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("algorithm", choices=["grpo", "ppo"])
    parser.add_argument("--runs", nargs="+", choices=list(RUNS), default=["torch-adamw", "lion"])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", help="where to save the curves (default: sentiment-ALGORITHM.png)")
    options = parser.parse_args()

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    print(f"{'run':<15}{'lr':>8}{'first 5':>9}{'last 5':>8}{'peak GB':>9}  sample")
    for run in options.runs:
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
            rewards, peak, sample = pool.submit(
                train, options.algorithm, run, options.steps, options.seed
            ).result()
        first, last, lr = statistics.mean(rewards[:5]), statistics.mean(rewards[-5:]), RUNS[run][1]
        print(f"{run:<15}{lr:>8.0e}{first:>9.2f}{last:>8.2f}{peak / 1e9:>9.2f}  {sample!r}", flush=True)
        axes.plot(range(1, len(rewards) + 1), rewards, label=f"{run}, lr {lr:.0e}, peak {peak / 1e9:.2f} GB")
    axes.set(
        xlabel="step", ylabel="mean reward", ylim=(0, 1.02), title=f"distilgpt2, {options.algorithm.upper()}"
    )
    axes.legend(loc="lower right")
    path = options.plot or f"sentiment-{options.algorithm}.png"
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
