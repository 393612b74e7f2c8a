// Lines over a socket's descriptor. `net.Socket` would do, but loading it and Node's streams takes a sixth of
// the sidecar's own start time. These are the bindings beneath it, of the one Node release that dshgate pins.
import { StringDecoder } from 'node:string_decoder'

const { binding } = /** @type {any} */ (process)
const { Pipe, constants } = binding('pipe_wrap')
const { WriteWrap, streamBaseState, kReadBytesOrError, kArrayBufferOffset } = binding('stream_wrap')

/**
 * @param {number} descriptor
 * @param {(line: string) => void} onLine
 * @param {() => void} onEnd
 * @returns {(line: string) => void} writes a line; libuv queues what the socket cannot take yet
 */
export function openLines(descriptor, onLine, onEnd) {
  const pipe = new Pipe(constants.SOCKET)
  const decoder = new StringDecoder()
  let partial = ''
  pipe.onread = (/** @type {ArrayBuffer | undefined} */ buffer) => {
    const size = streamBaseState[kReadBytesOrError]
    if (size < 0) return onEnd()
    if (!buffer) return
    const lines = decoder.write(Buffer.from(buffer, streamBaseState[kArrayBufferOffset], size)).split('\n')
    lines[0] = partial + lines[0]
    partial = lines.pop() ?? ''
    for (const line of lines) onLine(line)
  }
  if (pipe.open(descriptor) || pipe.readStart()) throw new Error(`descriptor ${descriptor} is not a socket`)
  /** @param {number} status */
  const oncomplete = status => status < 0 && onEnd()
  return line =>
    void oncomplete(pipe.writeUtf8String(Object.assign(new WriteWrap(), { oncomplete }), line + '\n'))
}
