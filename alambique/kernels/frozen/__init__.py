"""Make models whose weights never move (LoRA bases, teachers) small and fast on a CPU."""
