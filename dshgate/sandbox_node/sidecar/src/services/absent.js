// What a plugin gets for a service that has no meaning here, so that the rest of it can run.
import { unsupported } from '../notes.js'

/** Offering something harms nobody when nobody comes for it; asking for something cannot be answered. */
const OFFER = /^(handle|intercept|on|register.*)$/

/**
 * @param {string} path
 * @param {string} reason
 * @returns {any}
 */
export const absentService = (path, reason) =>
  new Proxy(() => {}, {
    get: (_, key) =>
      typeof key === 'symbol' || key === 'then' ? undefined : absentService(`${path}.${key}`, reason),
    apply() {
      if (OFFER.test(path.slice(path.lastIndexOf('.') + 1))) return () => {}
      throw unsupported(path, reason)
    },
  })
