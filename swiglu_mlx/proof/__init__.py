"""Prove what other people's modules compute, from the ops that they run.

mlp.py           is this call of a module a gated MLP of ours?
per_token.py     may this module run twice, and on a tile of tokens at a time?
projections.py   which modules are projections, and which unknown ones are safe to repeat?
recognize.py     asks those questions before any call, for patch's report
sharing.py       lets identical blocks share a proof
probe.py         runs a copy of a module with stand-ins for its projections
expressions.py   turns the ops into expressions that can be compared
effects.py       notices if the code under proof changes any state
graph.py         reads the ops from MLX
"""
