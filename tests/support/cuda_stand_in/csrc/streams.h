// Streams, events and graphs, with the rules of a capture. All work is done as soon as it is enqueued.
#pragma once

#include <set>
#include <utility>

#include "devices.h"

struct Stream;

struct Capture {
    unsigned long long id;
    std::set<Stream*> streams;  // the one that began it, and those that have waited for its events
    size_t nodes = 0;
    bool invalidated = false;
};

struct Stream {
    int device = -1;             // -1 for the default stream, which each device has
    int priority = 0;
    Capture* capture = nullptr;
    bool unjoined = false;       // it has captured work that no other stream has waited for
};

struct Event {
    Stream* stream = nullptr;    // where it was last recorded
    Capture* capture = nullptr;
};

inline Stream default_stream;
inline std::atomic<unsigned long long> captures_begun;
inline std::atomic<int> captures_open;
inline thread_local Capture* own_capture = nullptr;
inline thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

// Null and the other small handles all name a default stream.
inline Stream* stream_of(void* handle) {
    return reinterpret_cast<size_t>(handle) < 16 ? &default_stream : static_cast<Stream*>(handle);
}

inline cudaError_t invalidate(Capture* capture, const char* what) {
    if (capture) capture->invalidated = true;
    return refuse(what, cudaErrorStreamCaptureUnsupported);
}

// For the calls that a thread may not make while it captures.
#define FORBID_IN_CAPTURE() \
    if (own_capture && capture_mode != cudaStreamCaptureModeRelaxed) return invalidate(own_capture, __func__)

// Any work for the device: it becomes a node of the stream's capture, if there is one.
inline cudaError_t enqueue(Counter& counter, void* handle) {
    open_context();
    Stream* stream = stream_of(handle);
    if (stream->device >= 0 && stream->device != current_device) {
        return refuse("work for a stream of another device", cudaErrorInvalidResourceHandle);
    }
    if (stream->capture) {
        stream->capture->nodes++;
        stream->unjoined = true;
    } else if (own_capture) {
        return invalidate(own_capture, "work outside the capture, which a replay would leave out");
    }
    counter++;
    return cudaSuccess;
}

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int priority) {
    open_context();
    *handle = reinterpret_cast<cudaStream_t>(new Stream{current_device, priority});
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
    return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
    *priority = stream_of(handle)->priority;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    if (Capture* capture = stream_of(handle)->capture) return invalidate(capture, __func__);
    FORBID_IN_CAPTURE();
    open_context();
    syncs++;
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    if (captures_open) return invalidate(own_capture, __func__);
    open_context();
    syncs++;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned) {
    open_context();
    *handle = reinterpret_cast<cudaEvent_t>(new Event);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
    delete reinterpret_cast<Event*>(handle);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
    Stream* stream = stream_of(handle);
    *reinterpret_cast<Event*>(event) = {stream, stream->capture};
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t) {
    FORBID_IN_CAPTURE();
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t) {
    FORBID_IN_CAPTURE();
    event_syncs++;
    return cudaSuccess;
}

// Waiting for a captured event forks a stream into that capture, or joins the event's stream if it is in already.
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event_handle, unsigned) {
    Stream* stream = stream_of(handle);
    Event* event = reinterpret_cast<Event*>(event_handle);
    if (!event->capture) {
        stream_waits++;
        return stream->capture ? invalidate(stream->capture, "a capture that waits for other work") : cudaSuccess;
    }
    if (stream->capture) {
        event->stream->unjoined = false;
    } else {
        stream->capture = event->capture;
        event->capture->streams.insert(stream);
    }
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    std::swap(*mode, capture_mode);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode) {
    Stream* stream = stream_of(handle);
    if (stream == &default_stream) return invalidate(nullptr, "a capture of the default stream");
    own_capture = new Capture{++captures_begun, {stream}};
    stream->capture = own_capture;
    captures_open++;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
    Stream* origin = stream_of(handle);
    Capture* capture = origin->capture;
    if (!capture) return refuse("the end of a capture that has not begun", cudaErrorIllegalState);
    bool unjoined = false;
    for (Stream* stream : capture->streams) {
        unjoined |= stream != origin && stream->unjoined;
        stream->capture = nullptr;
        stream->unjoined = false;
    }
    own_capture = nullptr;
    captures_open--;
    *graph = nullptr;
    if (capture->invalidated) return cudaErrorStreamCaptureInvalidated;
    if (unjoined) return refuse("a forked stream that was not joined", cudaErrorStreamCaptureUnjoined);
    *graph = reinterpret_cast<cudaGraph_t>(capture);
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
    *status = stream_of(handle)->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t* graph,
    const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* dependencies
) {
    Capture* capture = stream_of(handle)->capture;
    if (id) *id = capture ? capture->id : 0;
    if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
    if (dependencies) *dependencies = 0;
    return cudaStreamIsCapturing(handle, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
    *count = reinterpret_cast<Capture*>(graph)->nodes;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
    *executable = reinterpret_cast<cudaGraphExec_t>(graph);
    live_graphs++;
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) { return enqueue(graph_launches, stream); }

// A `Capture` is never freed, since events may still point at it.
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) {
    FORBID_IN_CAPTURE();
    live_graphs--;
    return cudaSuccess;
}

}
