"""Quantize a timm classifier on a directory of your own photographs."""

import argparse
from pathlib import Path

import edgequant


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory of 32 or more typical images")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a name that timm knows")
    parser.add_argument("--target", default="xnnpack", help="for example ethos-u85-256")
    parser.add_argument("--recipe", help="a preset or a .toml file")
    parser.add_argument("--out", type=Path, default=Path("out"), help="directory for the results")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    model = edgequant.load_model(f"timm:{args.model}")
    images = model.load_data(args.images)
    result = edgequant.quantize(model.program, images, args.target, args.recipe)
    result.save(args.out / "classifier.pte")
    result.recipe.save(args.out / "classifier.toml")
    result.report.save(args.out / "classifier.html")
    print(result.report)


if __name__ == "__main__":
    main()
