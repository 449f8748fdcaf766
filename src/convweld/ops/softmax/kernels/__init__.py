"""Device code for softmax, log_softmax and logsumexp, both ways.

Every pass first sums over a row and then maps its elements. The bytes that must move are one read of each input and
one write of the output, so the schedules differ only in where a row waits for its sum: in registers (`_resident`), in
the L2 cache (`_staggered`), or wherever it has got to (`_streamed`).

A program takes `F.rows` rows and holds a stretch of them as `F.chunks` tiles, `F.block` elements long. Several narrow
tiles fit a length like 192 or 896 with no idle lanes, and are combined element by element before one reduction crosses
threads. `F` is a `launch.Form`: all that is fixed at compile time.

A forward sum is a pair (peak, total) standing for total·exp(peak). The peak is clamped to the finite range, so that
differences of peaks are never NaN, and infinities and NaN reach the result through the total alone.
"""
