"""Runs source and result on the same inputs. Shares no code with lifting or lowering."""
