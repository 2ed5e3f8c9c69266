"""Tokenizers as people write them for themselves. Nothing here imports ours."""

import collections
import itertools
import re

import torch

CORPUS = (
    "Once upon a time, there was a little fox. She didn't like the rain, so she'd hide in 12,345 boxes!\n\n"
    "\"We'll see,\" said the owl.  Then   the rain stopped -- and THEY'RE all happy in 2024...\n"
    "\t고객: 안녕하세요, 안녕! café 🦊🦉\n"
) * 3
GPT2 = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
GPT4 = (
    r"""'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"""
)


def join(word, pair):
    out = []
    for symbol in word:
        if out and (out[-1], symbol) == pair and out[-1] == pair[0]:
            out[-1] += symbol
        else:
            out.append(symbol)
    return out


def learn(words, count):
    merges = []
    for _ in range(count):
        if pairs := collections.Counter(pair for word in words for pair in itertools.pairwise(word)):
            merges.append(pairs.most_common(1)[0][0])
            words = [join(word, merges[-1]) for word in words]
    return merges


def apply(word, merges):
    while present := [pair for pair in itertools.pairwise(word) if pair in merges]:
        word = join(word, min(present, key=merges.index))
    return word


class Characters:
    def __init__(self, first=0, marks=(), unknown=None, lower=False):
        self.x = [*[None] * first, *marks, *sorted(set(CORPUS.lower() if lower else CORPUS))]
        self.unknown, self.lower = unknown, lower

    def __len__(self):
        return len(self.x)

    def encode(self, text):
        text = text.lower() if self.lower else text
        return [self.x.index(c if c in self.x or self.unknown is None else self.unknown) for c in text]

    def decode(self, ids):
        return "".join(self.x[i] for i in ids)


class Batched(Characters):
    def encode(self, texts):
        return torch.tensor([Characters.encode(self, text) for text in texts])

    def decode(self, rows):
        return [Characters.decode(self, row) for row in rows.tolist()]


class WithEnds(Characters):
    """Its marks have no names, and decode leaves them out."""

    def __init__(self):
        super().__init__(3)

    def encode(self, text, bos, eos):
        return [1] * bos + super().encode(text) + [2] * eos

    def decode(self, ids):
        return super().decode([i for i in ids if i > 2])


class AlwaysEnds(WithEnds):
    def encode(self, text, add_bos=True, add_eos=True):
        return super().encode(text, add_bos, add_eos)


class BytePairs:
    def __init__(self, pattern=None, merges=90, marks=(), errors="replace", shuffle=False, by_token=False):
        import regex

        self.split = regex.compile(pattern).findall if pattern else lambda text: [text]
        self.pattern, self.errors, self.marks, self.by_token = pattern, errors, marks, by_token
        self.merges = learn([self.symbols(word) for word in self.split(CORPUS)], merges)
        tokens = list(dict.fromkeys([bytes([b]) for b in range(256)] + [a + b for a, b in self.merges]))
        self.table = dict(enumerate([mark.encode() for mark in marks] + (sorted(tokens) if shuffle else tokens)))
        self.ids = {token: i for i, token in self.table.items()}

    def __len__(self):
        return len(self.table)

    def symbols(self, word):
        return [bytes([byte]) for byte in word.encode()]

    def encode(self, text):
        parts = re.split(f"({'|'.join(map(re.escape, self.marks)) or '(?!)'})", text)
        words = [[[p.encode()]] if p in self.marks else map(self.symbols, self.split(p)) for p in parts]
        return [self.ids[token] for part in words for word in part for token in apply(word, self.merges)]

    def decode(self, ids):
        chunks = [self.table[i] for i in ids] if self.by_token else [b"".join(self.table[i] for i in ids)]
        return "".join(chunk.decode(errors=self.errors) for chunk in chunks)


class CharacterPairs:
    """`end` is None, or how </w> ends each word: "apart" or "attached"."""

    def __init__(self, pattern, end=None, in_order=True):
        self.pattern, self.end = pattern, end
        self.merges = learn(self.words(CORPUS), 90)
        letters = sorted({*CORPUS} - {*" \n\t"} if end else {*CORPUS})
        letters += {"apart": ["</w>"], "attached": [c + "</w>" for c in letters], None: []}[end]
        tokens = list(dict.fromkeys(letters + [a + b for a, b in self.merges]))
        self.tokens = ["<unk>", *(tokens if in_order else sorted(tokens))]

    def __len__(self):
        return len(self.tokens)

    def words(self, text):
        words = re.findall(self.pattern, text)
        return [{"apart": [*w, "</w>"], "attached": [*w[:-1], w[-1] + "</w>"], None: [*w]}[self.end] for w in words]

    def encode(self, text):
        tokens = [token for word in self.words(text) for token in apply(word, self.merges)]
        return [self.tokens.index(token) if token in self.tokens else 0 for token in tokens]

    def decode(self, ids):
        text = "".join(self.tokens[i] for i in ids)
        return text.replace("</w>", " ").strip() if self.end else text


class LongestMatch(CharacterPairs):
    def encode(self, text):
        ids = []
        while text:
            token = max((token for token in self.tokens[1:] if text.startswith(token)), key=len, default=text[0])
            ids.append(self.tokens.index(token) if token in self.tokens else 0)
            text = text[len(token) :]
        return ids


class Words:
    def __init__(self, split, unknown=True):
        self.split = split
        self.words = ["<unk>"] * unknown + sorted(set(split(CORPUS)))

    def __len__(self):
        return len(self.words)

    def encode(self, text):
        return [self.words.index(word if word in self.words else "<unk>") for word in self.split(text)]

    def decode(self, ids):
        return re.sub(r" ([,.!])", r"\1", " ".join(self.words[i] for i in ids))
