"""The loaders that shardfeed is raced against. Each says which settings won, and over what."""

# Makes glibc's malloc keep freed memory, so that a large buffer is not faulted in afresh for each
# batch. shardfeed needs no such setting: its workers keep up to 64 MiB by themselves.
RECYCLING = {
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
}
