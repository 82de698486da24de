"""Lessons as the student and the teacher will read them."""

from collections.abc import Sequence
from dataclasses import dataclass

from project.data.collator import Collator, Prepared
from project.data.privileged.context import Lesson
from project.errors import UserError


@dataclass(frozen=True)
class View:
    place: int
    """The row's index among those of all ranks, which seeds its rollout."""
    lesson: Lesson
    student: Prepared
    teacher: Prepared


@dataclass(frozen=True)
class LessonBatch:
    origins: list[str]
    views: list[View]
    """This rank's rows."""


@dataclass(frozen=True)
class Viewer:
    student: Collator
    teacher: Collator | None
    """Without one, both sides read the student's prompt, and no context is prepared."""

    def batch(self, share: slice, rows: Sequence[Lesson]) -> LessonBatch:
        return LessonBatch([row.origin for row in rows], self.views(list(enumerate(rows))[share]))

    def views(self, rows: Sequence[tuple[int, Lesson]]) -> list[View]:
        return [self._view(place, lesson) for place, lesson in rows]

    def _view(self, place: int, lesson: Lesson) -> View:
        try:
            student = self.student.prepare(lesson.question.prompt)
            return View(place, lesson, student, self.teacher.prepare(lesson.teacher) if self.teacher else student)
        except UserError as error:
            raise UserError(f"{lesson.origin}: {error}") from error
