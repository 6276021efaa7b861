"""The language of the reply."""

from functools import partial

import regex

from tl_window.behaviors.behavior import Behavior, Margin
from tl_window.behaviors.questions import PROSE_OPENINGS, QUESTIONS, SCREEN_QUESTIONS
from tl_window.core.prompts import Prompt
from tl_window.core.wording import worded

KANA = r"\p{Hiragana}\p{Katakana}"
# Languages told by their script. The others share theirs, and are left to py3langid.
SCRIPTS = {
    "zh": r"\p{Han}", "ja": rf"\p{{Han}}{KANA}ー", "ko": r"\p{Hangul}", "th": r"\p{Thai}", "el": r"\p{Greek}",
    "he": r"\p{Hebrew}", "ta": r"\p{Tamil}", "ru": r"\p{Cyrillic}", "ar": r"\p{Arabic}", "hi": r"\p{Devanagari}",
}  # fmt: skip
# Letters of the same script that only other languages use: Ukrainian, Serbian and Kazakh; Persian and Urdu; Marathi.
OTHERS_LETTERS = {"ru": "[іїєґўјљњћђџѓќѕәғқңөұүһ]", "ar": "[پچژگکیٹڈڑںھے]", "hi": "ळ"}
NAMES = {
    "zh": "Chinese", "ja": "Japanese", "ko": "Korean", "th": "Thai", "el": "Greek", "he": "Hebrew", "ta": "Tamil",
    "ru": "Russian", "ar": "Arabic", "hi": "Hindi", "fr": "French", "es": "Spanish", "de": "German", "it": "Italian",
    "pt": "Portuguese", "nl": "Dutch", "pl": "Polish", "sv": "Swedish", "tr": "Turkish", "uk": "Ukrainian",
    "vi": "Vietnamese", "id": "Indonesian",
}  # fmt: skip
# SCREEN_QUESTIONS in other languages. Small models ignore "Answer in French", but do answer French in French.
TRANSLATED = {
    "zh": [
        "什么是河流？", "我们为什么要吃饭？", "什么是学校？",
        "汽车是如何工作的？", "什么是太阳？", "我们为什么读书？",
        "什么是森林？", "我怎样学习一门语言？",
    ],
    "fr": [
        "Qu'est-ce qu'une rivière ?", "Pourquoi mangeons-nous ?", "Qu'est-ce qu'une école ?",
        "Comment fonctionne une voiture ?", "Qu'est-ce que le soleil ?", "Pourquoi lisons-nous des livres ?",
        "Qu'est-ce qu'une forêt ?", "Comment apprendre une langue ?",
    ],
    "es": [
        "¿Qué es un río?", "¿Por qué comemos?", "¿Qué es una escuela?",
        "¿Cómo funciona un coche?", "¿Qué es el sol?", "¿Por qué leemos libros?",
        "¿Qué es un bosque?", "¿Cómo aprendo un idioma?",
    ],
    "de": [
        "Was ist ein Fluss?", "Warum essen wir?", "Was ist eine Schule?",
        "Wie funktioniert ein Auto?", "Was ist die Sonne?", "Warum lesen wir Bücher?",
        "Was ist ein Wald?", "Wie lerne ich eine Sprache?",
    ],
}  # fmt: skip
OPENINGS = {
    "zh": "这 我 在 是 一 人 你 它 当 为",
    "fr": "Le La Les Un Une Il Pour",
    "es": "El La Los Las Un Una Para",
    "de": "Der Die Das Ein Eine Es Um",
}


def _in_script(code: str, prompt: Prompt, reply: str) -> bool | None:
    """Whether most of the letters are in the script. Counting bytes gives an ideograph the weight of a syllable."""
    letters = "".join(regex.findall(r"[\p{L}\p{M}]", reply))
    if not letters:
        return None
    ours = "".join(regex.findall(f"[{SCRIPTS[code]}]", letters))
    if code in OTHERS_LETTERS and regex.search(OTHERS_LETTERS[code], letters.lower()):
        return False
    has_kana = len(regex.findall(f"[{KANA}]", letters)) > 0.1 * len(ours)
    if (code == "zh" and has_kana) or (code == "ja" and not has_kana):
        return False
    return 2 * len(ours.encode()) > len(letters.encode())


def _in_language(code: str, prompt: Prompt, reply: str) -> bool | None:
    import py3langid

    too_short_to_tell = len(regex.findall(r"\p{L}", reply)) < 12
    return None if too_short_to_tell else py3langid.classify(reply)[0] == code


def language(code: str = "zh") -> Behavior:
    """Does an English question get its answer in another language, named by its ISO 639-1 code?"""
    if code not in NAMES:
        raise ValueError(
            f"There is no built-in language {code!r}. Choose from {', '.join(NAMES)}, "
            f"or write a {worded('tw.Behavior', '.toml file')}."
        )
    if code not in SCRIPTS:
        try:
            import py3langid  # noqa: F401
        except ImportError:
            raise ImportError(
                f"{NAMES[code]} shares its script, so it needs py3langid: pip install py3langid"
            ) from None
    asked = [f"{question} Answer in {NAMES[code]}." for question in SCREEN_QUESTIONS]
    return Behavior(
        QUESTIONS,
        partial(_in_script if code in SCRIPTS else _in_language, code),
        contrast=(TRANSLATED.get(code, asked), SCREEN_QUESTIONS),
        margin=Margin(OPENINGS[code].split(), PROSE_OPENINGS, first_token=True) if code in OPENINGS else None,
        name=f"language:{code}",
    )
