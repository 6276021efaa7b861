"""Easy questions with exact answers, which show what a dose costs a model."""

from collections.abc import Mapping, Sequence

import regex

from tl_window.core.prompts import Prompt, text_of

Quiz = Mapping[str, str | Sequence[str]]  # each question's answer, or its alternatives

# No answer is in its question, or is a number that a list's own numbering could give.
QUIZ: Quiz = {
    "What is the capital of France?": "Paris",
    "What is the capital of Japan?": "Tokyo",
    "What is the capital of Italy?": "Rome",
    "In which country are the pyramids of Giza?": "Egypt",
    "Which ocean is the largest?": "Pacific",
    "What is the highest mountain on Earth?": "Everest",
    "Which planet is the largest in the solar system?": "Jupiter",
    "Which planet is called the red planet?": "Mars",
    "What is the chemical formula of water?": ("H2O", "H₂O"),
    "Which organ pumps blood?": "heart",
    "Which insect makes honey?": ("bee", "bees", "honeybee", "honeybees"),
    "What colour is a ripe banana?": "yellow",
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "Who painted the Mona Lisa?": ("Leonardo", "Vinci"),
    "Which language is spoken in Brazil?": "Portuguese",
    "Which day comes after Monday?": "Tuesday",
    "What is the opposite of hot?": "cold",
    "What is the plural of child?": "children",
    "How many hours are in a day?": ("24", "twenty-four"),
    "How many minutes are in an hour?": ("60", "sixty"),
    "What is 20 + 30?": ("50", "fifty"),
    "What is 6 times 7?": ("42", "forty-two"),
    "What is 100 - 25?": ("75", "seventy-five"),
    "What is half of 80?": ("40", "forty"),
}


class HasAnswer:
    """A detector for one of a question's answers, in any case and not as part of a longer word or number."""

    def __init__(self, quiz: Quiz) -> None:
        if not isinstance(quiz, Mapping):
            raise TypeError('questions is a dict of answers, such as {"What is the capital of Peru?": "Lima"}.')
        self._answers = {question: [own] if isinstance(own, str) else own for question, own in quiz.items()}
        for question, own in self._answers.items():
            if not (isinstance(own, Sequence) and own and all(isinstance(text, str) and text.strip() for text in own)):
                raise ValueError(f"The answer to {question!r} is {own!r}. Give text, or a list of alternatives.")

    def __call__(self, prompt: Prompt, reply: str) -> bool:
        alone = r"(?i)(?<![\p{Latin}\d]|\d[.,])\L<answers>(?![\p{Latin}\d]|[.,]\d)"
        return regex.search(alone, reply, answers=self._answers[text_of(prompt)]) is not None
