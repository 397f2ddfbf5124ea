"""Trains a small gMLP on handwritten digits, exports it, and classifies held-out images through the server.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits" (Alpaydin and Kaynak, UCI, CC BY 4.0).
Needs: pip install scikit-learn
"""

import tempfile

import torch
from serving import serving
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from ffnserve import Client
from ffnserve_export import export
from ffnserve_models import GMLP

EPOCHS, BATCH = 25, 64

torch.manual_seed(0)
digits = load_digits()
# Each 8 by 8 image is a sequence of 16 patches of 2 by 2 pixels. Only the spatial weights know where a patch is.
patches = torch.tensor(digits.images / 16, dtype=torch.float32).unfold(1, 2, 2).unfold(2, 2, 2).reshape(-1, 16, 4)
train_x, test_x, train_y, test_y = train_test_split(patches, torch.tensor(digits.target), random_state=0)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gmlp = nn.Linear(4, 32), GMLP(d_model=32, d_ff=128, seq_len=16, depth=3, fixed_length=True)
        self.head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 10))

    def forward(self, x):
        return self.head(self.gmlp(self.embed(x)).mean(1))


classifier = Classifier()
optimizer = torch.optim.AdamW(classifier.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, EPOCHS * -(-len(train_x) // BATCH))
for _ in range(EPOCHS):
    for batch in torch.randperm(len(train_x)).split(BATCH):
        optimizer.zero_grad()
        nn.functional.cross_entropy(classifier(train_x[batch]), train_y[batch]).backward()
        optimizer.step()
        schedule.step()

with torch.no_grad(), tempfile.TemporaryDirectory() as repository:
    export(classifier, f"{repository}/digits", d_in=4, seq_len=16)
    with serving(repository) as url:
        logits = Client(url).transform("digits", test_x)
    served, local = logits.argmax(1), classifier(test_x).argmax(1)

print(f"right on {(served == test_y).float().mean():.1%} of {len(test_y)} held-out images")
print(f"{(served != local).sum()} predictions differ from PyTorch's")
