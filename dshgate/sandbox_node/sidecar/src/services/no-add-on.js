// Stands in for koffi and node-pty, so that one wheel serves every machine. On Linux only terminals use them.
const absent = () => {
  throw new Error('a terminal is not available under dshgate: it needs a native add-on')
}

export const spawn = absent
// Type declarations for Windows, which some packages make as they load.
export default { pointer: () => undefined, load: absent }
