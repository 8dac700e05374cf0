"""Operations on time-major sequences, in forms that `torch.compile` fuses well."""
