"""Video files and arrays: which frames come out, and what is refused."""

import io

import av
import numpy as np
import pytest

from polyrank import RequestError
from polyrank.multimodal import video_decoding
from polyrank.multimodal.video_decoding import open_video
from tests.support.pictures import clip, encoded, filmed, picture, recorded, video

FRAMES, FPS = video(1, count=12, fps=6.0, size=(64, 64))["video"]
WIDE = video(2, count=3)["video"][0]
MP4 = filmed(FRAMES, FPS)
WEBM = filmed(FRAMES, FPS, "webm", "libvpx", "yuv420p", crf="4")


def remuxed(content, container, tracks=1, **options):
    """The same packets in another file."""
    file = io.BytesIO()
    with av.open(io.BytesIO(content)) as source, av.open(file, "w", container, options=options) as output:
        copies = [output.add_stream_from_template(source.streams.video[0]) for _ in range(tracks)]
        for copy in copies:
            source.seek(0)
            for packet in source.demux(video=0):
                if packet.size:
                    packet.stream = copy
                    output.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize(
    ("container", "codec", "pixels", "options"),
    [
        ("mp4", "libx264", "yuv420p", {"crf": "10", "x264-params": "b-adapt=0:scenecut=0"}),  # out of order
        ("mov", "libx265", "yuv420p10le", {"crf": "10", "preset": "ultrafast", "x265-params": "log-level=none"}),
        ("webm", "libvpx", "yuv420p", {"crf": "4", "b": "2M"}),
        ("webm", "libvpx-vp9", "yuv444p", {"crf": "4", "deadline": "realtime"}),
        ("matroska", "libsvtav1", "yuv420p", {"crf": "4", "preset": "10"}),
        ("avi", "mpeg4", "yuv420p", {"qmax": "2"}),
        ("mp4", "mpeg4", "yuv420p", {"qmax": "2"}),  # only its frames tell their size
        ("avi", "libx264", "yuv420p", {"crf": "10", "x264-params": "b-adapt=0:scenecut=0"}),  # without times
        ("avi", "mjpeg", "yuvj420p", {"qmax": "2"}),
    ],
)
def test_each_container_and_codec_gives_the_chosen_frames(container, codec, pixels, options):
    opened = open_video(filmed(FRAMES, FPS, container, codec, pixels, **options))
    assert (opened.frame_count, opened.fps, opened.height, opened.width) == (12, FPS, 64, 64)
    indices = [0, 3, 3, 7, 11]
    errors = np.abs(np.stack(list(opened.read(indices))) - FRAMES[indices].astype(int))
    assert errors.mean((1, 2, 3)).max() < 8  # two different frames are over 50 apart


@pytest.mark.parametrize("turns", range(4))
def test_a_phone_s_rotation_is_applied(turns):
    """An MP4's track header has a matrix, which turns the picture clockwise."""
    cos, sin = [(1, 0), (0, 1), (-1, 0), (0, -1)][turns]
    matrix = np.array([cos << 16, sin << 16, 0, -sin << 16, cos << 16], ">i4").tobytes()
    content = bytearray(filmed(WIDE, 1))
    at = content.index(b"tkhd") + 44
    content[at : at + len(matrix)] = matrix
    opened = open_video(bytes(content))
    upright = np.rot90(WIDE, -turns, (1, 2))
    assert (opened.height, opened.width) == upright.shape[1:3]
    assert np.array_equal(list(opened.read([0, 1, 2])), upright)


@pytest.mark.parametrize(("matrix", "expected"), [("smpte170m", (255, 0, 0)), ("bt709", (255, 24, 0))])
def test_colours_follow_the_track_s_matrix(matrix, expected):
    """Both files hold Y'CbCr (81, 90, 240), which is red only in BT.601."""
    red = np.full((16, 16, 3), (255, 0, 0), np.uint8)
    content = filmed([red], 1, "mp4", "libx264", "yuv420p", qp="0", **{"x264-params": f"colormatrix={matrix}"})
    (frame,) = open_video(content).read([0])
    assert frame[8, 8].tolist() == pytest.approx(expected, abs=3)


def test_the_rate_follows_the_frames_times_where_the_header_disagrees():
    """A screen recorder writes its top rate in the header, and leaves out the frames in which nothing moves."""

    def pause(packet):
        packet.pts = packet.dts = packet.pts + 24 * (packet.pts >= 6)

    content = filmed(FRAMES, FPS, "webm", "libvpx", "yuv420p", pause, crf="4")
    assert 11 / open_video(content).fps == pytest.approx(11 / FPS + 4, abs=0.01)


def test_a_live_recording_has_no_duration():
    opened = open_video(remuxed(WEBM, "webm", live="1"))
    assert (opened.frame_count, opened.fps) == (12, pytest.approx(FPS, 0.001))


def test_only_the_first_track_is_decoded():
    """Each decoder holds frames, so a small file of many tracks could take gigabytes."""
    content = remuxed(MP4, "matroska", tracks=20)
    av.logging.set_level(av.logging.DEBUG)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as lines:
            assert open_video(content).frame_count == 12
    finally:
        av.logging.set_level(None)
    assert sum(text.startswith("Reinit context") for _, _, text in lines) == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a whole MP4"),
        (encoded(picture(1)), "not a whole MP4"),
        (recorded(*clip(1)["audio"]), "not a whole MP4"),
        (b"ffconcat version 1.0\nfile other.mp4\n", "not a whole MP4"),
        (MP4[: len(MP4) // 2], "not a whole MP4"),
        (remuxed(MP4, "mp4", movflags="empty_moov")[: len(MP4) // 2], "truncated"),
        (WEBM[: len(WEBM) // 2], "truncated"),
        (filmed(FRAMES, FPS, "avi", "mjpeg", "yuvj420p", qmax="2")[:12000], "truncated"),
        (filmed(FRAMES, FPS, "matroska", "ffv1", "yuv420p", level="1"), "its codec is not"),
        (filmed(FRAMES[:3], "1/1500"), "3,600 seconds"),
        ((FRAMES.astype(np.float32), FPS), r"float32 \(12, 64, 64, 3\), not uint8"),
        ((FRAMES.transpose(0, 3, 1, 2), FPS), "not uint8"),
        ((FRAMES[:0], FPS), "not uint8"),
        ((FRAMES, 0), "its rate is 0"),
        ((FRAMES, np.nan), "its rate is nan"),
        ((np.broadcast_to(np.uint8(0), (1, 2400, 4096, 3)), 1), "9,437,184 pixels"),
        ((np.broadcast_to(np.uint8(0), (120_001, 2, 2, 3)), 60), "120,000 frames"),
        ((np.broadcast_to(np.uint8(0), (10_000, 1080, 1920, 3)), 30), "20,000,000,000 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_videos_are_refused_with_their_cause(content, cause):
    with pytest.raises(RequestError, match=cause):
        open_video(content)


@pytest.mark.parametrize("limit", ["MAX_FRAME_PIXELS", "MAX_FRAMES", "MAX_DECODED_PIXELS"])
def test_a_file_past_a_limit_is_refused_before_it_is_decoded(monkeypatch, limit):
    needed = {"MAX_FRAME_PIXELS": 64 * 64, "MAX_FRAMES": 12, "MAX_DECODED_PIXELS": 12 * 64 * 64}[limit]
    monkeypatch.setattr(video_decoding, limit, needed)
    assert len(list(open_video(WEBM).read(range(12)))) == 12
    monkeypatch.setattr(video_decoding, limit, needed - 1)
    monkeypatch.setattr(video_decoding, "_decoded", lambda *_: pytest.fail("Nothing may be decoded"))
    with pytest.raises(RequestError, match=f"limit.* {needed - 1:,} "):
        open_video(WEBM)
