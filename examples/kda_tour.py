"""Kimi Delta Attention in tiny numbers. Each lesson prints what it computes and checks it.

KDA keeps a matrix S that maps keys to values. For each token it decays S, looks up the key, moves what
it found towards the new value, and then reads S with the query:

    S = diag(exp(g)) S;   u = beta (v - S^T k);   S = S + k u^T;   o = S^T q
"""

import math

import torch

import hybridattn

A, B = [1.0, 0.0], [0.0, 1.0]  # two orthogonal keys


def show(label, got, expected):
    expected = torch.as_tensor(expected, dtype=got.dtype)
    print(f"  {label:<46}", *(f"{x:9.4f}" for x in got.flatten()[:4].tolist()))
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-5)


def recall(keys, values, *, query, beta=1.0, g=(0.0, 0.0)):
    """Writes scalar values under 2-wide keys, and returns what `query` reads after each token."""
    tokens = len(keys)
    q, k, g = (torch.tensor(x).view(1, tokens, 1, 2) for x in ([query] * tokens, keys, [g] * tokens))
    v = torch.tensor(values).view(1, tokens, 1, 1)
    beta = torch.tensor(beta).expand(tokens).view(1, tokens, 1)
    out, _ = hybridattn.kda(q, k, v, g, beta, scale=1.0)
    return out.flatten()


print("1. A repeated pair changes nothing, and a new value overwrites. Writes: A=3, A=3, B=5, A=7.")
keys, values = [A, A, B, A], [3.0, 3.0, 5.0, 7.0]
show("KDA reads A", recall(keys, values, query=A), [3, 3, 3, 7])
show("KDA reads B", recall(keys, values, query=B), [0, 0, 5, 5])
sums = (torch.tensor(keys) * torch.tensor(values)[:, None]).cumsum(0)
show("plain linear attention adds them up under A", sums @ torch.tensor(A), [3, 6, 6, 13])

print("2. Beta is a learning rate: a token is one gradient step on |S^T k - v|^2 / 2. Writes: A=8, 4 times.")
for beta, expected in (1.0, [8, 8, 8, 8]), (0.5, [4, 6, 7, 7.5]), (0.0, [0, 0, 0, 0]):
    show(f"beta = {beta}", recall([A] * 4, [8.0] * 4, query=A, beta=beta), expected)

print("3. Decay is per key channel. Writes: A=8, B=8, then nothing. Only A's channel halves at each token.")
memory = {"keys": [A, B, A, A], "values": [8.0] * 4, "beta": [1.0, 1.0, 0.0, 0.0], "g": (-math.log(2), 0.0)}
show("reads A", recall(**memory, query=A), [8, 4, 2, 1])
show("reads B", recall(**memory, query=B), [0, 8, 8, 8])

print("4. The kernel works on chunks of tokens, and equals the recurrence. 100 random tokens:")
torch.manual_seed(0)
q, k = torch.nn.functional.normalize(torch.randn(2, 1, 100, 1, 2), dim=-1)
v, g, beta = torch.randn(1, 100, 1, 2), -0.05 * torch.rand(1, 100, 1, 2), 0.1 * torch.rand(1, 100, 1)
out, state = hybridattn.kda(q, k, v, g, beta, scale=1.0)
S, outputs = torch.zeros(2, 2), []
for q_t, k_t, v_t, g_t, beta_t in zip(*(x[0, :, 0] for x in (q, k, v, g, beta))):
    S = g_t.exp()[:, None] * S
    S = S + torch.outer(k_t, beta_t * (v_t - S.T @ k_t))
    outputs.append(S.T @ q_t)
show("the first outputs", out[0, :, 0], torch.stack(outputs))
show("the final state", state[0, 0], S)

print(
    "5. A segment is a map S -> M S + W that needs no start state, and maps compose. The final state again:"
)
cuts = slice(0, 60), slice(60, 90), slice(90, 100)
first, second, third = (hybridattn.kda_summary(k[:, t], v[:, t], g[:, t], beta[:, t]) for t in cuts)
empty = torch.zeros_like(state)
show("(first, then second), then third", first.then(second).then(third).apply(empty), state)
show("first, then (second, then third)", first.then(second.then(third)).apply(empty), state)

print("6. Two gates turn a projection into g. One has no floor; the other stays above its bound.")
raw, a_log = torch.tensor([-4.0, 0.0, 4.0, 400.0]), torch.zeros(1)
print(f"  {'raw':<46}", *(f"{x:9.4f}" for x in raw.tolist()))
unbounded = hybridattn.kda_gate(raw.view(1, 1, 1, 4), a_log).flatten()
bounded = hybridattn.kda_gate(raw.view(1, 1, 1, 4), a_log, lower_bound=-5.0).flatten()
show("Kimi Linear: -softplus(raw)", unbounded, [-0.018150, -0.693147, -4.018150, -400])
show("Kimi K3: -5 sigmoid(raw)", bounded, [-0.089931, -2.5, -4.910069, -5])
