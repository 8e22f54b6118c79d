save_data: run/example
src_vocab: run/example.vocab.src
data:
  corpus_1:
    path_src: data/train.src
    path_tgt: data/train.tgt
save_model: run/model
train_steps: 100000

batch_size: 4096
batch_type: tokens
accum_count: [4]

optim: "adam"
learning_rate: 2
warmup_steps: 10000
decay_method: "noam"
adam_beta2: 0.998
max_grad_norm: 0

hidden_size: 256
