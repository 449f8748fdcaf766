"""With a = act(norm(y)): out = a · squash(W₂ hidden_act(W₁ mean(a) + b₁) + b₂).

The small network's values lie side by side in one float32 table, a row a sample, and its gradients in another like it.
`problem.Table` gives the columns.
"""
