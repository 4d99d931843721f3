import streamshard as ss

SHARD_SIZES = (37, 0, 1, 62)
LANGUAGES = ("en", "de", "fr")


def create_sample(number):
    document = {"number": number, "lang": LANGUAGES[number % 3], "source": {"year": 2000 + number % 10}}
    if number % 4:
        document["score"] = number / 100
    return {"__key__": f"{number:06d}", "cls": number, "txt": "word " * (number % 7 + 1), "json": document}


def count_words(sample):
    return {"words": len(sample["txt"].split())}


def write_samples(path, samples):
    """Write `samples`, keyed by index unless they have a key, as one shard, and return its path."""
    with ss.TarWriter(path) as writer:
        for index, sample in enumerate(samples):
            writer.write({"__key__": f"{index:06d}", **sample})
    return path


def select_numbers(urls, where, **keywords):
    return [int(sample["cls"]) for sample in ss.WebDataset(urls, where=where, **keywords)]
