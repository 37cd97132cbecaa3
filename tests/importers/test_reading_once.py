"""The commands test another program's checksums on the bytes that they read anyway."""

import random
import zlib

from tests.support.stock import SAMPLES, command
from unified_ckpt.importers.toolkit.crc import RunningCrc
from unified_ckpt.importers.toolkit.files import Member


def test_pieces_in_any_order_give_the_checksum_of_zlib():
    chance = random.Random(0)
    for _ in range(200):
        pieces = [chance.randbytes(chance.randint(1, 300)) for _ in range(chance.randint(1, 6))]
        whole, placed = b"", []
        for piece in pieces:
            placed.append((len(whole), piece))
            whole += piece + bytes(chance.choice([0, 0, 7]))  # padding, which nobody reads
        chance.shuffle(placed)
        offset, first = placed[0]
        damaged = bytes([first[0] ^ 1 << chance.randrange(8)]) + first[1:]
        for read, proves in [(placed, True), ([(offset, damaged), *placed[1:]], False), (placed * 3, False)]:
            running = RunningCrc(len(whole))
            for start, piece in read:
                running.add(start, memoryview(piece))
            assert running.proves(zlib.crc32(whole)) == proves


def test_convert_reads_a_stock_checkpoint_once(tmp_path, monkeypatch):
    read, stock = {}, Member.read_into

    def counting(member, offset, buffer):
        read[member] = read.get(member, 0) + len(buffer)
        stock(member, offset, buffer)

    monkeypatch.setattr(Member, "read_into", counting)
    command("convert", SAMPLES / "oldest-z2" / "checkpoint", tmp_path / "out")
    assert len(read) >= 9 and all(count <= member.size for member, count in read.items())
