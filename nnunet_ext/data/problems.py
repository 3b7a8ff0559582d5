from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    where: str
    cause: str
    fix: str
    is_error: bool = True

    def __str__(self) -> str:
        return f"{'error' if self.is_error else 'note'}: {self.where}: {self.cause}. {self.fix}"
